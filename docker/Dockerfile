# One image for the coordinator and the sites. Build it from the repository's root:
#   docker build -f docker/Dockerfile -t fedct:cuda .
#   docker build -f docker/Dockerfile -t fedct:cpu --build-arg TORCH=cpu .
FROM python:3.14-slim

# cuda: PyPI's torch, which brings the CUDA libraries and also runs without a GPU. cpu: several GB less.
ARG TORCH=cuda
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PYTHONUNBUFFERED=1
COPY requirements.lock /source/
RUN case "$TORCH" in \
      cuda) pip install --constraint /source/requirements.lock torch ;; \
      cpu) pip install --constraint /source/requirements.lock --no-deps \
             --index-url https://download.pytorch.org/whl/cpu torch ;; \
      *) echo "TORCH is $TORCH, but must be cpu or cuda." >&2; exit 1 ;; \
    esac
COPY pyproject.toml README.md LICENSE /source/
COPY fedct /source/fedct
RUN pip install --constraint /source/requirements.lock "/source[postgres]" \
    && rm -r /source \
    && useradd --uid 10001 --home-dir /state --no-create-home fedct \
    && install -d -o fedct -g fedct -m 700 /state /state/server /state/server/artifacts

# /state and /tmp are all that it writes to, so the rest can be read-only.
USER 10001
ENV FEDCT_HOME=/state
VOLUME /state
WORKDIR /state
ENTRYPOINT ["fedct"]
CMD ["--help"]
