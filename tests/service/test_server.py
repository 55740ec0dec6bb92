"""The HTTP examples in docs/app-developers.md, sent to `jitaikit serve` on loopback."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import httpx2
from support.rehearsal import find_free_port, wait_for_server

import jitaikit

MANUAL_PATH = Path(__file__).parents[2] / "docs/app-developers.md"


def test_serve_returns_documented_responses(tmp_path):
    manual_text = MANUAL_PATH.read_text()
    examples = re.findall(r"```http\nPOST (\S+)\n(.+)\n\n(\d+) (.+)\n```", manual_text)
    assert len(examples) == manual_text.count("```http") > 0
    port, env = str(find_free_port()), {**os.environ, "JITAIKIT_TOKEN": "secret"}
    command = [sys.executable, "-m", "jitaikit", "serve", "--study", "miwaves", "--port", port]
    command += ["--db", tmp_path / "try.db", "--manual-updates"]
    url, headers = f"http://127.0.0.1:{port}", {"Authorization": "Bearer secret"}
    server = subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True)
    try:
        with httpx2.Client(base_url=url, headers=headers, timeout=60, trust_env=False) as client:
            wait_for_server(server, client)
            for path, request_body, expected_status, expected_body in examples:
                response = client.post(path, json=json.loads(request_body))
                assert response.status_code == int(expected_status), response.text
                assert json.loads(expected_body).items() <= response.json().items()
    finally:
        server.terminate()
    stderr = server.communicate()[1]
    # The server must not log participant ids or the token.
    assert "127.0.0.1" in stderr and not re.search("p1|secret|Warning", stderr)
    copied_db = shutil.copy(tmp_path / "try.db", tmp_path / "copy.db")
    assert len(jitaikit.export(copied_db).log) == 2
