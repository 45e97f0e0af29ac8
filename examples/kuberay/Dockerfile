# NOT RUN: the tests have neither Docker nor Kubernetes. docs/containers.md says what they do cover.
# From the repository's root:  docker build -f examples/kuberay/Dockerfile -t REGISTRY/chat:1 .

# Ubuntu's CRIU is too old. The script makes a relocatable copy of Debian's.
FROM debian:12 AS criu
COPY scripts/get-criu.sh /
RUN apt-get update && /get-criu.sh /opt/criu

FROM rayproject/ray:2.61.0-py311-gpu
COPY --from=criu /opt/criu /opt/criu
ENV RAY_CKPT_CRIU=/opt/criu/bin/criu

RUN pip install --no-cache-dir torch transformers
COPY --chown=ray . /home/ray/ray-ckpt
RUN pip install --no-cache-dir '/home/ray/ray-ckpt[s3]'

COPY examples/llm.py /home/ray/app/
ENV PYTHONPATH=/home/ray/app
