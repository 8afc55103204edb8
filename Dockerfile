ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
# cpu, or one of PyTorch's CUDA builds, whose wheels bring the CUDA libraries. cu130 needs NVIDIA driver 580 or later.
ARG TORCH=cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl/${TORCH}
RUN python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1
COPY deploy/requirements.txt /tmp/
RUN pip install ${TORCH_INDEX:+--index-url $TORCH_INDEX} $(grep -E '^torch(vision)?==' /tmp/requirements.txt) \
    && pip install -r /tmp/requirements.txt
COPY . /src
RUN pip install --no-deps /src && pip check

FROM ${BASE}
RUN useradd --uid 10001 --home-dir /data --no-create-home calibserve && install -d -o calibserve /data
COPY --from=build /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH CALIBSERVE_HOST=0.0.0.0 CALIBSERVE_STORE=sqlite:////data/calibserve.db
# GKE mounts the NVIDIA driver here and does not tell the loader. Elsewhere the folder is absent and has no effect.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 10001
WORKDIR /data
VOLUME /data
EXPOSE 8000
HEALTHCHECK --interval=15s --timeout=5s --start-period=120s \
    CMD ["python", "-c", "import http.client as h, os; c = h.HTTPConnection('127.0.0.1', int(os.getenv('CALIBSERVE_PORT') or 8000)); c.request('GET', '/healthz'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["calibserve"]
CMD ["serve"]
