# Each preset trains as CoreDiff's of the same name does, at about the same cost.

paper:
  model:
    width: 96
  training:
    steps: 50000
    round_steps: 500
    batch_size: 16
    patch_px: 128
    learning_rate: 0.0002
    average_steps: 2000

compact:
  model:
    width: 32
  training:
    steps: 2000
    round_steps: 50
    batch_size: 8
    patch_px: 48
    learning_rate: 0.002
    average_steps: 100

tiny:
  model:
    width: 8
  training:
    steps: 150
    round_steps: 30
    batch_size: 8
    patch_px: 32
    learning_rate: 0.01
    average_steps: 5
