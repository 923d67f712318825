# The targets `coordinator` and `agent`. The context is the root of the repository.
ARG RUST_IMAGE=rust:1.100-bookworm
ARG BASE_IMAGE=debian:bookworm-slim

FROM ${RUST_IMAGE} AS build
WORKDIR /src
COPY Cargo.toml Cargo.lock ./
COPY .cargo .cargo
COPY configs configs
COPY crates crates
COPY fuzz fuzz
# Compilation is skipped if the image already has /programs.
RUN [ -d /programs ] || { \
        cargo build --release --locked --workspace --bins && \
        install -D -t /programs target/release/coordinator target/release/device-agent && \
        rm -rf target; }

FROM ${BASE_IMAGE} AS base
# A new volume takes its owner and mode from the directory that it is mounted on.
RUN useradd --uid 10001 --no-create-home reticent && install -d -o reticent -g reticent -m 700 /site /boards
USER 10001:10001

FROM base AS coordinator
COPY --from=build /programs/coordinator /usr/local/bin/
WORKDIR /site
ENV COORDINATOR_HTTP__LISTEN=0.0.0.0:8088
EXPOSE 8088 8883
CMD ["coordinator", "serve"]

FROM base AS agent
COPY --from=build /programs/device-agent /usr/local/bin/
COPY deploy/lab/claim-board /usr/local/bin/
CMD ["claim-board"]
