# Sotto's two images:
#   docker build --target sotto --tag sotto .
#   docker build --target sotto-crypto --tag sotto-crypto .
ARG BUILDER_IMAGE=rust:1.95-bookworm
ARG RUNTIME_IMAGE=gcr.io/distroless/cc-debian12:nonroot
ARG PYTHON_IMAGE=python:3.13-slim-bookworm

FROM ${BUILDER_IMAGE} AS build
WORKDIR /source
COPY . .
# A builder may bring both binaries in /prebuilt, as the one from tests/stand-ins does.
RUN mkdir /empty && if [ ! -x /prebuilt/sotto ] || [ ! -x /prebuilt/sotto-crypto ]; then \
      cargo build --locked --release -p sotto -p sotto-crypto \
      && install -D -t /prebuilt target/release/sotto target/release/sotto-crypto; \
    fi

# The users differ, so that neither can read the other's folder even on a shared volume.
FROM ${RUNTIME_IMAGE} AS sotto
COPY --from=build --chown=10001:10001 /empty /data
COPY --from=build /prebuilt/sotto /usr/local/bin/
USER 10001:10001
WORKDIR /data
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s CMD ["/usr/local/bin/sotto", "health", "--dir", "/data"]
ENTRYPOINT ["/usr/local/bin/sotto"]
CMD ["serve", "--dir", "/data"]

FROM ${RUNTIME_IMAGE} AS sotto-crypto
COPY --from=build --chown=10002:10002 /empty /data
COPY --from=build /prebuilt/sotto-crypto /usr/local/bin/
USER 10002:10002
WORKDIR /data
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s CMD ["/usr/local/bin/sotto-crypto", "health", "--dir", "/data"]
ENTRYPOINT ["/usr/local/bin/sotto-crypto"]
CMD ["serve", "--dir", "/data"]

# Only for compose.yaml. It is here so that it shares the one compilation.
FROM ${PYTHON_IMAGE} AS compose-setup
COPY --from=build /prebuilt/ /usr/local/bin/
COPY deploy/compose/provision.py /
ENTRYPOINT ["python3", "/provision.py"]
