# Images in `root`, with one subfolder for each class. They are packed on first use.
# Unless `root` has train/ and val/, `val_fraction` of each class is set aside for validation.
# `group` is a column, or a pattern on the path, that names images which stay on one side.
name: folder
val_fraction: 0.1
