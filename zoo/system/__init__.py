"""What any program needs of the machine: files, downloads, child processes, progress, optional packages."""
