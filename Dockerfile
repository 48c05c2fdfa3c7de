# docker build --target slim -t serve-gateway:VERSION .
#     Independent gateways. It has no Ray.
# docker build --target ray --build-arg RAY_IMAGE=YOUR_IMAGE -t serve-gateway-ray:VERSION .
#     Bridges and sidecars, whose Ray and Python must be the cluster's own.
ARG PYTHON_IMAGE=python:3.12-slim
ARG RAY_IMAGE=rayproject/ray:2.61.0-py312

FROM ${PYTHON_IMAGE} AS wheel
WORKDIR /source
COPY pyproject.toml README.md ./
COPY gateway gateway
COPY constraints.txt deploy/docker/install.sh deploy/docker/healthcheck.py /dist/
COPY deploy/docker/requirements.py ./
RUN python -m pip wheel --no-cache-dir --no-deps --wheel-dir /dist . \
    && python requirements.py > /dist/requirements.txt

FROM ${PYTHON_IMAGE} AS slim-environment
COPY --from=wheel /dist /dist
RUN sh /dist/install.sh /opt/gateway

FROM ${RAY_IMAGE} AS ray-environment
USER root
COPY --from=wheel /dist /dist
RUN sh /dist/install.sh /opt/gateway --with-this-ray

FROM ${RAY_IMAGE} AS ray
# It must be the user that Ray runs as.
ARG RAY_USER=1000
USER root
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libuv1 tini \
    && rm -rf /var/lib/apt/lists/*
COPY --from=ray-environment /opt/gateway /opt/gateway
# Not on PATH as a whole, so that `python` and `pip` remain the image's own.
RUN ln -s /opt/gateway/bin/gateway /usr/local/bin/gateway
USER ${RAY_USER}
ENV GATEWAY_HOST=0.0.0.0 GATEWAY_ADMIN_HOST=0.0.0.0
EXPOSE 8000 8266 9000 9901
HEALTHCHECK --interval=10s --start-period=30s CMD ["/opt/gateway/bin/python", "/opt/gateway/healthcheck.py"]
ENTRYPOINT ["tini", "-s", "--", "gateway"]
CMD ["run"]

FROM ${PYTHON_IMAGE} AS slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libuv1 tini \
    && rm -rf /var/lib/apt/lists/* \
    && python -B -m pip uninstall --yes pip
COPY --from=slim-environment /opt/gateway /opt/gateway
RUN ln -s /opt/gateway/bin/gateway /usr/local/bin/gateway
USER 10001:10001
ENV GATEWAY_HOST=0.0.0.0 GATEWAY_ADMIN_HOST=0.0.0.0
EXPOSE 8000 9000 9901
HEALTHCHECK --interval=10s --start-period=30s CMD ["/opt/gateway/bin/python", "/opt/gateway/healthcheck.py"]
ENTRYPOINT ["tini", "-s", "--", "gateway"]
CMD ["run"]
