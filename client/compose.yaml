# One hospital's site. It publishes no port. README.md beside this file has the steps.
services:
  site:
    image: fedct
    build:
      context: ..
      dockerfile: docker/Dockerfile
    command: [client, join, --site, "${SITE:?Set SITE to the name in the invitation}", --config, /config/site.yaml]
    init: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    environment: [HTTPS_PROXY]
    volumes:
      - state:/state
      - ./site.yaml:/config/site.yaml:ro
      - "${SCANS:?Set SCANS to the folder of CT images}:/data:ro"
    # For an NVIDIA GPU, install the NVIDIA Container Toolkit and remove these comment signs.
    # deploy:
    #   resources:
    #     reservations:
    #       devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

volumes:
  state:
