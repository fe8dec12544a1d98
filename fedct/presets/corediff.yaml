# docs/training.md explains each setting.

# The authors' architecture, with the scaling and loss that train fastest. Sized for a GPU.
paper:
  model:
    width: 64
    depths: [2, 3, 6, 3, 2]
    modulation_width: 32
    sampling_steps: 2
    input_share: 0.125  # two steps smooth more than ten, and this gives the noise its texture back
    <<: &tuned
      hu_range: [-1400, 3072]
      input_zero_hu: 0
      input_unit_hu: 400
      output_unit_hu: 60
      rollout_share: 0.9
      relative_loss_floor_hu: 5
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
    depths: [2, 1, 2, 1, 1]
    modulation_width: 8
    sampling_steps: 2
    <<: *tuned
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
    depths: [1, 1, 1, 1, 1]
    modulation_width: 4
    sampling_steps: 2
    <<: *tuned
  training:
    steps: 150
    round_steps: 30
    batch_size: 8
    patch_px: 32
    learning_rate: 0.01
    average_steps: 5
