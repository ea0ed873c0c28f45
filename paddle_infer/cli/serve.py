"""`paddle-infer serve`."""

import os
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from typing import Annotated

from typer import Option

from paddle_infer.cli.flag_groups import FlagGroup, with_flag_groups
from paddle_infer.cli.flags import SERVED_ENGINE_FLAGS, RayAddress
from paddle_infer.engine.factory import EngineFactory
from paddle_infer.errors import RequestError
from paddle_infer.serving.settings import ServerSettings
from paddle_infer.validation import check_size

API_KEY_VARIABLE = "PADDLE_INFER_API_KEY"


@dataclass(frozen=True)
class ServerFlags:
    """The fields of ServerSettings."""

    served_model_name: Annotated[
        str | None, Option(help="The `model` that requests must name. By default, --model as it is typed.")
    ] = None
    api_key: Annotated[
        str | None, Option(help=f"Require this bearer token. By default, ${API_KEY_VARIABLE}, which `ps` cannot see.")
    ] = None
    max_body_bytes: Annotated[str, Option(help="The largest body.")] = f"{ServerSettings.max_body_bytes >> 20}M"
    max_images: Annotated[int, Option(help="The most images in a request.")] = ServerSettings.max_images
    max_image_pixels: Annotated[int, Option(help="The most pixels in an image.")] = ServerSettings.max_image_pixels
    max_n: Annotated[int, Option(help="The highest n, best_of and num_beams.")] = ServerSettings.max_n
    max_prompts: Annotated[int, Option(help="The most prompts in a request.")] = ServerSettings.max_prompts
    max_texts: Annotated[int, Option(help="The most texts to embed or rerank in a request.")] = ServerSettings.max_texts
    max_queue: Annotated[int, Option(help="The most requests at once, waiting or running.")] = ServerSettings.max_queue
    client_timeout: Annotated[
        float,
        Option(
            help="Seconds that a client may take to send its headers or its body, or go without reading its answer."
        ),
    ] = ServerSettings.client_timeout
    shutdown_timeout: Annotated[float, Option(help="Seconds that requests in flight may take after SIGTERM.")] = (
        ServerSettings.shutdown_timeout
    )
    allow_origin: Annotated[
        list[str] | None,
        Option(
            metavar="ORIGIN",
            help="Let web pages from this origin, such as http://localhost:3000, call the server (CORS). * allows "
            "every page. By default, none is allowed. May be repeated.",
        ),
    ] = None

    def settings(self, model: str) -> ServerSettings:
        values = asdict(self)
        name = values.pop("served_model_name")
        values["allow_origins"] = values.pop("allow_origin") or ()
        values["max_body_bytes"] = check_size("--max-body-bytes", self.max_body_bytes)
        # Not Typer's `envvar`, which takes an empty variable for none, and so would leave the server open.
        values["api_key"] = os.environ.get(API_KEY_VARIABLE) if self.api_key is None else self.api_key
        return ServerSettings(model if name is None else name, **values)


SERVER_FLAGS = FlagGroup.of(ServerFlags)


@with_flag_groups
def serve(
    factory: Annotated[EngineFactory, SERVED_ENGINE_FLAGS],
    server_flags: Annotated[ServerFlags, SERVER_FLAGS],
    host: Annotated[str, Option(help="The address to listen on. 0.0.0.0 is all of the machine's.")] = "127.0.0.1",
    port: Annotated[int, Option(help="The port to listen on. 0 takes any free one.")] = 8000,
    replicas: Annotated[int | None, Option(help="Run this many engines behind one address, on Ray Serve.")] = None,
    ray_address: RayAddress = None,
) -> None:
    """Serve a model over an OpenAI-compatible HTTP API."""
    settings = server_flags.settings(factory.model)
    if not all(map(find_spec, ("fastapi", "prometheus_client", "uvicorn"))):
        raise RequestError("`serve` needs packages that are not installed. Run: pip install 'paddle-infer[serve]'")
    if replicas is not None:
        from paddle_infer.cluster.replicated_server import serve_replicas

        serve_replicas(factory, settings, host, port, replicas, ray_address)
        return
    if ray_address is not None:
        raise RequestError("--ray-address is for replicas on Ray. Give --replicas too.")
    from paddle_infer.serving.listener import run_server

    run_server(factory.load, settings, host, port)
