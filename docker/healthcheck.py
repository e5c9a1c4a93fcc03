"""Fails unless the server in this container is ready. Images have no curl."""

import os
import sys
from http.client import HTTPConnection

server = HTTPConnection("127.0.0.1", int(os.environ.get("TENSORKILN_PORT") or 8000), timeout=4)
server.request("GET", "/v2/health/ready")
sys.exit(server.getresponse().status != 200)
