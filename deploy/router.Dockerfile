# The balancer's image when prefill and decode are apart: nginx, and vllm-router beside it. It copies no files.
ARG NGINX_IMAGE=nginx:1.28
FROM ${NGINX_IMAGE}

# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/router \
    && /opt/router/bin/pip install --no-cache-dir vllm-router==0.2.0
ENV PATH=${PATH}:/opt/router/bin
