# For A2. For A3, add -a3 to the tag. Build from the repository's root.
ARG BASE_IMAGE=quay.io/ascend/vllm-ascend:v0.35.0rc1
FROM ${BASE_IMAGE}

COPY . /opt/longcat-ascend
# With --no-deps, pip cannot replace the image's torch, torch_npu or vllm. The first way needs no internet; the second
# is for a base image whose setuptools is too old, and fetches a newer one for the build alone.
RUN python3 -m pip install --no-cache-dir --no-deps --no-index --no-build-isolation /opt/longcat-ascend \
    || python3 -m pip install --no-cache-dir --no-deps /opt/longcat-ascend

ENV VLLM_NO_USAGE_STATS=1
EXPOSE 8000
ENTRYPOINT ["/opt/longcat-ascend/deploy/entrypoint.sh"]
CMD ["serve"]
