# A study. docs/federation.md explains every setting.
#   fedct server start --config study.yaml

# The name and port at which the sites reach this machine. Change it before you invite anyone.
address: coordinator.example.org:8470

# These decide the model, and are fixed once a round has finished.
methods: [corediff]  # add diffuce for cone-beam CT
preset: compact  # paper needs a GPU at each site
# rounds: 40
strategy: median  # with three sites or more, one that misleads is outvoted
# init: /state/server/studies/001/corediff.safetensors  # start from an earlier study's model
# recipes:
#   corediff:
#     training:
#       batch_size: 16

# These may change between two starts.
min_sites: 2  # no round runs with fewer
round_deadline_s: 3600  # after this, a round goes on without the sites that are still training
# tracking_uri: https://mlflow.example.org
