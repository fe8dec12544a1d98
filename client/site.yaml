# A site. The coordinator can change none of this. docs/federation.md explains every setting.
#   fedct client join --site NAME --invite FILE --config site.yaml --check

# The folder of CT images, which fedct only reads. compose.yaml mounts it at /data.
data: /data

# The dose to simulate for scans that have no low-dose twin, as a fraction of their own.
dose_fraction: 0.25

# This share of the patients never trains, and is scored.
held_out_share: 0.2

device: auto

# What this site agrees to do.
methods: [corediff, diffuce, redcnn]
evaluate_only: false  # true: never train, and score the final models on every patient
backbones: []  # pretrained models on this machine that a study may name
min_steps: 10  # no update leaves after less training
min_training_patients: 1

# What may leave beside the updates. Delete what must stay.
share: [slice_count, round_scores, final_scores, calibrated_scores, comparison_scores]
min_patients: 3  # scores over fewer held-out patients stay at the site

# Differential privacy for each patient, under which no score or count leaves. See docs/privacy.md.
# privacy: {epsilon: 8, delta: 1.0e-5}
