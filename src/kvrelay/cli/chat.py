"""`kvrelay chat`: its flags. The work is in `conversation`."""

from typing import Annotated

import typer

from kvrelay.cli.client_flags import DEFAULT_URL, ApiKey, Model, TlsCa, TlsCert, TlsKey, Url, number


def chat(
    url: Url = DEFAULT_URL,
    system: Annotated[str | None, typer.Option(help="The system prompt.")] = None,
    max_tokens: Annotated[
        int | None, number("Maximum tokens in an answer. Default: all that fit.", 1)
    ] = None,
    temperature: Annotated[float, number("0 takes the likeliest token.", 0)] = 0.7,
    top_p: Annotated[float | None, number("Sample within this much probability.", 0, 1)] = None,
    top_k: Annotated[int | None, number("Sample among this many tokens.", 1)] = None,
    min_p: Annotated[
        float | None, number("Skip tokens below this share of the likeliest.", 0, 1)
    ] = None,
    seed: Annotated[int | None, number("Makes the answers repeatable.", 0)] = None,
    model: Model = None,
    api_key: ApiKey = None,
    tls_ca: TlsCa = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    image: Annotated[
        list[str] | None, typer.Option(help="A file or URL for the first message. Repeatable.")
    ] = None,
) -> None:
    """Chat with the served model. Piped input is read as one message a line."""
    from kvrelay.cli.conversation import Conversation
    from kvrelay.client.http import Endpoint

    flags = {
        "max_tokens": max_tokens,
        "temperature": temperature,
        "top_p": top_p,
        "top_k": top_k,
        "min_p": min_p,
        "seed": seed,
    }
    sampling = {name: value for name, value in flags.items() if value is not None}
    endpoint = Endpoint(url, api_key, tls_ca=tls_ca, tls_cert=tls_cert, tls_key=tls_key)
    Conversation(endpoint, model, system, sampling, image or ()).run()
