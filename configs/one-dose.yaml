# A model for one dose alone. It smooths cleaner scans too much until it is calibrated.
#   fedct train --data scans -o model.safetensors --config configs/one-dose.yaml
preset: compact
data:
  dose_fraction: 0.05
training:
  other_dose_share: 0
  other_kernel_share: 0
