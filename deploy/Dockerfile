# From the repository's root: docker build -f deploy/Dockerfile -t refloat .
ARG BASE_IMAGE=python:3.11-slim

FROM $BASE_IMAGE AS build
# pip reads these. With PIP_NO_INDEX=1 everything comes from deploy/wheels.
ARG PIP_INDEX_URL
ARG PIP_NO_INDEX
COPY . /source
WORKDIR /source
RUN mkdir -p deploy/wheels \
    && python3 -m venv /opt/refloat \
    && /opt/refloat/bin/pip install --no-cache-dir --disable-pip-version-check \
        --find-links deploy/wheels --constraint constraints.txt '.[azure,gcs,s3,search,tracing]'

FROM $BASE_IMAGE
# A new Docker volume takes its owner and its mode from the folder that it covers.
RUN echo 'refloat:x:10001:10001::/var/lib/refloat:/bin/sh' >>/etc/passwd \
    && echo 'refloat:x:10001:' >>/etc/group \
    && mkdir -p -m 700 /var/lib/refloat \
    && chown 10001:10001 /var/lib/refloat
# Python's images come without bytecode, and this user could not write it: every start and every
# health check would compile the standard library again.
RUN python3 -m compileall -q -x '/(site-packages|tests?|idlelib|lib2to3)/' \
    "$(python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')"
COPY --from=build /opt/refloat /opt/refloat
ENV PATH=/opt/refloat/bin:$PATH REFLOAT_HOME=/var/lib/refloat
# By number, or Kubernetes cannot tell that it is not root.
USER 10001:10001
WORKDIR /var/lib/refloat
ENTRYPOINT ["refloat"]
CMD ["--help"]
