# The server, on JAX for the CPU. docs/clients.md has the commands.
FROM python:3.11-slim

COPY pyproject.toml README.md LICENSE /source/
COPY keras_llm /source/keras_llm
RUN pip install --no-cache-dir "/source[serve]" && rm -r /source \
    && useradd --create-home llm && install -d -o llm /home/llm/.cache

USER llm
# Downloads, quantized weights and compiled steps.
VOLUME /home/llm/.cache
EXPOSE 8000
# It listens for the container's network, but answers only to localhost and any further --allow-host.
ENTRYPOINT ["keras-llm", "serve", "--host", "0.0.0.0", "--allow-host", "localhost"]
