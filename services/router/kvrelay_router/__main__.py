import gc

from kvrelay.serving import run_service
from kvrelay.settings import FleetSettings, ModelSettings, RouterSettings, handed_over
from kvrelay.text.tokenizer import keep_torch_out
from kvrelay_router.fleet import Fleet
from kvrelay_router.fronts import serve_fronts
from kvrelay_router.relay import Relay


async def serve() -> None:
    settings = handed_over(RouterSettings)
    fleet = Fleet(handed_over(FleetSettings))
    async with serve_fronts(Relay(fleet, settings), handed_over(ModelSettings), settings):
        gc.freeze()  # a full collection would otherwise pause every stream to walk the imports
        await fleet.follow()


keep_torch_out()
run_service("router", serve)
