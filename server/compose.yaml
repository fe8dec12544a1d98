# The coordinator, with MLflow on PostgreSQL. README.md beside this file has the steps.
x-confined: &confined
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

x-fedct: &fedct
  <<: *confined
  image: fedct:cpu
  build:
    context: ..
    dockerfile: docker/Dockerfile
    args: {TORCH: cpu}
  init: true
  tmpfs: [/tmp]
  networks: [default, database]
  environment:  # PostgreSQL's client reads these, so no password is stored with a study
    PGHOST: postgres
    PGUSER: fedct
    PGPASSWORD: &password "${DB_PASSWORD:?Put DB_PASSWORD in .env, as README.md shows}"

x-store: &store "postgresql+psycopg2:///fedct"

services:
  server:
    <<: *fedct
    command: [server, start, --config, /config/study.yaml, --tracking-uri, *store]
    ports: ["8470:8470"]  # the port of the address in study.yaml
    volumes:
      - state:/state
      - artifacts:/state/server/artifacts
      - ./study.yaml:/config/study.yaml:ro
    depends_on:
      mlflow: {condition: service_healthy}  # it creates the tables

  mlflow:
    <<: *fedct
    command: [ui, --no-browser, --host, 0.0.0.0, --port, "5000", --store, *store]
    ports: ["127.0.0.1:5000:5000"]  # the page has no login, so it is for this machine alone
    volumes: ["artifacts:/state/server/artifacts:ro"]  # models and reports, but no key
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:5000/health')"]
      interval: 10s
      start_period: 120s
    depends_on:
      postgres: {condition: service_healthy}

  postgres:
    <<: *confined
    image: postgres:15
    user: postgres
    environment:
      POSTGRES_USER: fedct
      POSTGRES_DB: fedct
      POSTGRES_PASSWORD: *password
    tmpfs: [/tmp, "/var/run/postgresql:mode=1777"]
    volumes: ["database:/var/lib/postgresql/data"]
    networks: [database]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, fedct]
      interval: 5s
      start_period: 60s

networks:
  database:
    internal: true

volumes:
  state:
  artifacts:
  database:
