version: v2
modules:
  - path: proto
lint:
  use:
    - STANDARD
    - COMMENT_MESSAGE
    - COMMENT_RPC
    - COMMENT_SERVICE
  except:
    # Enum values appear as they are in job files and JSON: `fp32`, "SUCCEEDED".
    - ENUM_VALUE_PREFIX
    # Standard methods return their resource.
    - RPC_RESPONSE_STANDARD_NAME
    - RPC_REQUEST_RESPONSE_UNIQUE
