# From the repository's root:  docker build -t neurosvm -f docker/Dockerfile .
ARG BASE=debian:bookworm-slim

FROM ${BASE} AS python
RUN apt-get update \
    && apt-get install --yes --no-install-recommends python3 \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/*

FROM python AS build
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates python3-venv
COPY pyproject.toml README.md LICENSE /source/
COPY neurosvm /source/neurosvm
COPY atlases /source/atlases
RUN python3 -m venv /opt/neurosvm \
    && /opt/neurosvm/bin/pip install --no-cache-dir "/source[dicom]" \
    && /opt/neurosvm/bin/pip uninstall --yes pip setuptools \
    && cd /opt/neurosvm/lib/python3*/site-packages \
    && find scipy sklearn numba matplotlib networkx nibabel -type d -name tests -prune -exec rm -rf {} +

FROM python
COPY --from=build /opt/neurosvm /opt/neurosvm
# A container's file system is ephemeral, so the kernels, compiled for the host CPU, are cached in the output directory.
ENV PATH=/opt/neurosvm/bin:$PATH LANG=C.UTF-8 HOME=/nonexistent
ENTRYPOINT ["neurosvm"]
