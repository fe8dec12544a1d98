# One image for the coordinator and the sites. Build it from the repository's root:
#   docker build -f docker/Dockerfile -t fedct .
FROM python:3.11-slim

ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PYTHONUNBUFFERED=1
COPY pyproject.toml requirements.lock README.md LICENSE /source/
COPY fedct /source/fedct
# PyPI's torch brings the CUDA libraries, and runs on the CPU where there is no GPU.
RUN pip install --constraint /source/requirements.lock /source \
    && rm -r /source \
    && useradd --uid 10001 --create-home fedct \
    && install -d -o fedct -g fedct -m 700 /state

USER 10001
ENV FEDCT_HOME=/state
VOLUME /state
WORKDIR /state
ENTRYPOINT ["fedct"]
CMD ["--help"]
