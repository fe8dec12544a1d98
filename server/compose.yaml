# The coordinator. README.md beside this file has the steps.
x-fedct: &fedct
  image: fedct
  build:
    context: ..
    dockerfile: docker/Dockerfile
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  volumes:
    - state:/state
    - ./study.yaml:/config/study.yaml:ro

services:
  server:
    <<: *fedct
    command: [server, start, --config, /config/study.yaml]
    ports: ["8470:8470"]  # the port of the address in study.yaml
    restart: unless-stopped

  ui:
    <<: *fedct
    profiles: [ui]
    command: [ui, --no-browser]
    network_mode: host  # the page has no login, so it listens on the host's loopback alone

volumes:
  state:
