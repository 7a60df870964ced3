from kvrelay.config.settings import RouterSettings, handed_over
from kvrelay_router.runtime.siblings import Siblings

settings, siblings = handed_over(RouterSettings), Siblings.from_environment()
# Imported here, so that a supervisor does without the entrypoints and their memory.
if settings.router_processes > 1 and siblings.socket_path is None:
    from kvrelay_router.supervisor import run_supervisor

    run_supervisor(settings)
else:
    from kvrelay_router.main import run_router

    run_router(settings, siblings)
