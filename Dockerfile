# Untested: this image has never been built. docs/install.md says how to run it.
FROM ubuntu:24.04

# Intel's OpenCL runtime. Ubuntu's own is too old for Lunar Lake and Arc B-series.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gnupg python3-venv software-properties-common \
    && add-apt-repository -y ppa:kobuk-team/intel-graphics \
    && apt-get install -y --no-install-recommends intel-opencl-icd ocl-icd-libopencl1 \
    && rm -rf /var/lib/apt/lists/*

ARG EXTRAS=genai
COPY . /usr/src/ovserve
RUN python3 -m venv /opt/ovserve && /opt/ovserve/bin/pip install --no-cache-dir "/usr/src/ovserve[$EXTRAS]"

RUN useradd --system --create-home --home-dir /data ovserve
USER ovserve
ENV PATH=/opt/ovserve/bin:$PATH OVSERVE_REPO=/data/models
VOLUME /data
EXPOSE 8000 9000
ENTRYPOINT ["ovserve"]
CMD ["serve", "--host", "0.0.0.0"]
