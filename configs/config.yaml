# `data` and `recipe` come before `model`, so that a model file can bring its own.
defaults:
  - schema
  - _self_
  - data: mnist_sample
  - recipe: mnist
  - model: mlp
  - dist: none
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

# The trainer keeps its own run folder and log; Hydra writes only a sweep's multirun.yaml.
hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${sweep_dir:${run_dir}}
  help:
    app_name: python -m train
    template: |
      Trains an image classifier. Without arguments: an MLP on the shipped MNIST sample.

        python -m train model=auto data.root=FOLDER   # the best model for a folder of images
        python -m train model=lenet data=mnist
        python -m train model=resnet50_v2 gpus=4 data.root=FOLDER   # which holds train.rec and val.rec
        python -m train model=resnet18_v1b pretrained=true data=folder data.root=FOLDER
        python -m train model=resnet18_v2 data=records data.train=a.rec data.val=b.rec
        python -m train model=import model.path=net.cfg model.weights=net.weights data.train=a.rec
        python -m train model=lenet run_dir=runs/a resume=true   # starts or continues runs/a
        python -m train model=lenet dist=local dist.workers=2   # dist=cluster for many machines
        python -m train --config-dir runs/a   # repeats that run
        python -m train --multirun lr=0.01,0.1

      Choose from each group with group=name. The model sets the default data and recipe.

      $APP_CONFIG_GROUPS
      Change any of these keys with key=value; docs/config.md explains each.

      $CONFIG
      --cfg job prints the config without training, --config-dir FOLDER adds your own configs,
      and --hydra-help lists Hydra's other flags.
