# The packaged starter model, from the nine public patients that are credited below.
#   fedct train --data SITES -o fedct/starter/starter.safetensors --config configs/starter.yaml
preset: compact
data:
  dose_fraction: 0.08  # so the doses run from 4% to the full one
  held_out_share: 0
model:
  relative_loss_floor_hu: 1
  keep_levels: true
  level_cell_px: 4  # about a small lesion, which so keeps more of its contrast
training:
  steps: 10000
  average_steps: 500
  other_dose_share: 1
  other_kernel_share: 0.15
  own_noise_weight: 0.17  # it cannot know the dose, so it errs towards doing too little
  reference_noise_hu: 24  # or it would know these nine, and smooth a new noisy patient too much
credits:
  - "The Cancer Imaging Archive, CC BY 4.0: doi:10.7937/qxk2-qg03, 10.7937/m87f-mz83, 10.7937/k9/tcia.2018.sc20fo18 and the collection CMB-CRC"
  - "The Cancer Imaging Archive, CC BY 3.0: doi:10.7937/tcia.2019.woskq5oo, 10.7937/k9/tcia.2016.eln8ygle and 10.7937/k9/tcia.2015.lo9ql9sx"
  - "The Cancer Imaging Archive, CC BY 3.0: doi:10.7937/k9/tcia.2017.7hs46erv and 10.7937/k9/tcia.2018.smt36lpn"
