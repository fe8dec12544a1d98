# A site. The coordinator can change none of this. docs/federation.md explains every setting.
#   fedct client join --site NAME --invite FILE --config site.yaml

# The folder of CT images, which fedct only reads. compose.yaml mounts it at /data.
data: /data

# The dose to simulate for scans that have no low-dose twin, as a fraction of their own.
dose_fraction: 0.25

# This share of the patients never trains, and is scored.
held_out_share: 0.2

# Scores over fewer held-out patients stay at the site.
min_patients: 3

device: auto
