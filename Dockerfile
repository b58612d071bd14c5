FROM python:3.12.11-slim-bookworm AS build
COPY . /source
RUN python -m venv /opt/perdure \
    && /opt/perdure/bin/pip install --no-cache-dir --constraint /source/constraints.txt '/source[all]'

FROM python:3.12.11-slim-bookworm
# A new volume takes the owner of the directory that it is mounted on.
RUN useradd --create-home --uid 1000 perdure \
    && install -d -o perdure -g perdure -m 0700 /app /payloads
COPY --from=build /opt/perdure /opt/perdure
COPY --chown=perdure examples /app/examples
ENV PATH=/opt/perdure/bin:$PATH PYTHONUNBUFFERED=1
USER perdure
WORKDIR /app
CMD ["perdure", "worker", "examples/approvals.py"]
