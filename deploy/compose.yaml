# A lab: `docker compose up --build` in this directory. Its settings are in .env.

x-confined: &confined
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging: { driver: json-file, options: { max-size: 10m } }

x-build: &build
  context: ..
  dockerfile: deploy/Dockerfile
  args:
    RUST_IMAGE: ${RUST_IMAGE}
    BASE_IMAGE: ${BASE_IMAGE}

services:
  # Creates the site, enrolls the boards, and then simulates their sensors and the labels.
  scene:
    <<: *confined
    build: { <<: *build, target: coordinator }
    entrypoint: [sh, -c, 'exec coordinator play /site /boards $${TABLE:+--data /table} "$$@"', sh]
    command: --host coordinator --agents ${AGENTS} --fleets ${FLEETS} --speed ${SPEED} ${LAYOUT}
    environment:
      TABLE: ${TABLE}
    volumes:
      - site:/site
      - boards:/boards
      - ${TABLE:-/dev/null}:/table:ro
    healthcheck:
      test: find /boards -name readings.csv -newermt '5 seconds ago' | grep -q .
      interval: 3s
      start_period: 5m

  coordinator:
    <<: *confined
    build: { <<: *build, target: coordinator }
    restart: on-failure
    depends_on:
      scene: { condition: service_healthy }
    ports: ["127.0.0.1:${PORT}:8088"]
    volumes: ["site:/site"]
    healthcheck:
      test: coordinator status --fleet lab --json | grep -q '"running":.true'
      interval: 3s
      start_period: 5m

  agent:
    <<: *confined
    build: { <<: *build, target: agent }
    restart: on-failure
    init: true
    deploy:
      replicas: ${AGENTS}
    depends_on:
      coordinator: { condition: service_healthy }
    volumes: ["boards:/boards"]
    healthcheck:
      test: [CMD, device-agent, check, /tmp/board, --rounds, "1"]
      interval: 10s
      start_period: 1m

volumes:
  site:
  boards:
