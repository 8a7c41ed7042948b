"""Signs cards with the official SDK. Writes keys.json, and each card as the SDK serves it, under its key's name."""

import json
from pathlib import Path

from a2a import types
from a2a.server.request_handlers.response_helpers import agent_card_to_dict
from a2a.utils.signing import create_agent_card_signer
from cryptography.hazmat.primitives.asymmetric import ec
from jwt.algorithms import ECAlgorithm


def card(versions: list[str]) -> types.AgentCard:
    needs_token = [types.SecurityRequirement(schemes={"token": types.StringList(list=["all"])})]
    bearer = types.SecurityScheme(http_auth_security_scheme=types.HTTPAuthSecurityScheme(scheme="bearer"))
    extension = types.AgentExtension(uri="urn:example", params={"ratio": 0.5, "count": 1e21, "nothing": "", "😀": 1})
    return types.AgentCard(
        name="Signé",
        description="A card with empty values, numbers and letters that a canonical form must get right.",
        version="7.1",
        capabilities=types.AgentCapabilities(streaming=False, extensions=[extension]),
        default_input_modes=["text/plain"],
        default_output_modes=["text/plain"],
        security_schemes={"token": bearer},
        security_requirements=needs_token,
        skills=[
            types.AgentSkill(id="s", name="S", description="A skill.", tags=["t"], security_requirements=needs_token)
        ],
        supported_interfaces=[
            types.AgentInterface(url="http://0.0.0.0:1/", protocol_binding="JSONRPC", protocol_version=version)
            for version in versions
        ],
    )


if __name__ == "__main__":
    keys = {}
    for name, versions in {"old": ["1.0"], "new": ["1.0", "0.3"]}.items():
        key = ec.generate_private_key(ec.SECP256R1())
        keys[name] = ECAlgorithm.to_jwk(key.public_key(), as_dict=True)
        sign = create_agent_card_signer(key, {"kid": name, "alg": "ES256", "jku": None, "typ": "JOSE"})  # type: ignore[arg-type]
        Path(f"{name}.json").write_text(json.dumps(agent_card_to_dict(sign(card(versions)))))
    Path("keys.json").write_text(json.dumps(keys))
