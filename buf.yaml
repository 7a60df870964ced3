version: v2
modules:
  - path: protos
lint:
  use:
    - STANDARD
    - COMMENTS
  except:
    # Clients call kvrelay.v1.Inference, not kvrelay.v1.InferenceService.
    - SERVICE_SUFFIX
breaking:
  use:
    - FILE
