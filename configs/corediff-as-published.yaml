# CoreDiff's recipe as its authors describe it. It needs a GPU and many hours.
#   fedct train --data scans -o model.safetensors --config configs/corediff-as-published.yaml
preset: paper
model:
  sampling_steps: 10
  input_share: 0
  hu_range: [-1024, 3072]
  input_zero_hu: -1024
  input_unit_hu: 4096
  output_unit_hu: 4096
  rollout_share: 0
  relative_loss_floor_hu: null
training:
  steps: 150000
  batch_size: 4
  patch_px: 512
  optimiser: adam
  learning_rate: 0.0002
  average_steps: 2000
  other_dose_share: 0
  other_kernel_share: 0
