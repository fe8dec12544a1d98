# One hospital's site. It publishes no port. README.md beside this file has the steps.
x-site: &site
  command:
    - client
    - join
    - --site
    - "${SITE:?Set SITE to the name in the invitation}"
    - --invite
    - /state/invitation
    - --config
    - /config/site.yaml
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: on-failure:5  # it ends for good once it holds the final models
  environment: [HTTPS_PROXY]
  volumes:
    - state:/state
    - ./site.yaml:/config/site.yaml:ro
    - "${SCANS:?Set SCANS to the folder of CT images}:/data:ro"

services:
  site:  # needs an NVIDIA GPU and the NVIDIA Container Toolkit
    <<: *site
    image: fedct:cuda
    build:
      context: ..
      dockerfile: docker/Dockerfile
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

  site-cpu:
    <<: *site
    profiles: [cpu]
    image: fedct:cpu
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args: {TORCH: cpu}

volumes:
  state:
