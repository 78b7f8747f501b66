# For A2. For A3, add -a3 to the tag. Build from the repository's root.
ARG BASE_IMAGE=quay.io/ascend/vllm-ascend:v0.35.0rc1
FROM ${BASE_IMAGE}

COPY . /opt/longcat-ascend
# The base image has all that we need, so the build fetches nothing and cannot replace torch, torch_npu or vllm.
RUN python3 -m pip install --no-cache-dir --no-index --no-deps --no-build-isolation /opt/longcat-ascend

ENV VLLM_NO_USAGE_STATS=1
EXPOSE 8000
ENTRYPOINT ["/opt/longcat-ascend/deploy/entrypoint.sh"]
CMD ["serve"]
