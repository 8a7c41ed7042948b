"""Fails unless every crate that the two programs are built from can be used under a permissive licence."""

import re
import subprocess
import sys

ALLOWED = {
    "0BSD", "Apache-2.0", "BSD-2-Clause", "BSD-3-Clause", "BSL-1.0", "CC0-1.0", "CDLA-Permissive-2.0", "ISC", "MIT",
    "MIT-0", "Unicode-3.0", "Unicode-DFS-2016", "Unlicense", "Zlib",
    # It asks only that changes to the crate's own files be shared.
    "MPL-2.0", "MPL-2.0+",
}  # fmt: skip


def is_allowed(expression: str) -> bool:
    """Evaluates an SPDX expression, innermost brackets first. An exception only ever grants more."""
    expression = re.sub(r" WITH [\w.-]+", "", expression).replace("/", " OR ")
    while bracket := re.search(r"\(([^()]*)\)", expression):
        expression = expression.replace(bracket[0], "MIT" if is_allowed(bracket[1]) else "refused")
    return any(all(name.strip() in ALLOWED for name in choice.split(" AND ")) for choice in expression.split(" OR "))


if __name__ == "__main__":
    assert is_allowed("(MIT OR GPL-3.0) AND ISC") and not is_allowed("MIT AND (GPL-3.0)") and not is_allowed("")
    tree = "cargo tree --locked -p sotto -p sotto-crypto --edges normal,build --prefix none --format {l}|{p}"
    crates = {
        line.removesuffix(" (*)") for line in subprocess.check_output(tree.split(), text=True).splitlines() if line
    }
    refused = sorted(crate for crate in crates if not is_allowed(crate.split("|")[0]))
    print(f"{len(crates)} crates, {len(refused)} under a licence that is not allowed", *refused, sep="\n")
    sys.exit(bool(refused))
