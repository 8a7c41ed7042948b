# The tests' scripted agent, on the official A2A SDK.
ARG PYTHON_IMAGE=python:3.13-slim-bookworm
FROM ${PYTHON_IMAGE}
WORKDIR /agent
COPY --chown=65534:65534 tests/python/requirements.txt tests/python/hosting.py tests/python/scripted_agent.py ./
RUN grep -E '^(a2a-sdk|uvicorn)' requirements.txt \
    | xargs -d '\n' python3 -m pip install --quiet --no-cache-dir --disable-pip-version-check
USER 65534:65534
ENTRYPOINT ["python3", "scripted_agent.py"]
