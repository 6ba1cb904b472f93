# Sourced by the other scripts. `use_environment EXTRAS` makes .venv, or adds to it, when those
# extras have not been installed from the present pyproject.toml, and puts it first on PATH.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# Some mirrors of the Hugging Face hub ask for a timeout of years, which overflows in its client.
if [ "${HF_HUB_ETAG_TIMEOUT:-0}" -gt 86400 ]; then export HF_HUB_ETAG_TIMEOUT=86400; fi

use_environment() {
  local venv=$root/.venv
  local stamp=$venv/installed-$1
  if ! cmp -s "$root/pyproject.toml" "$stamp"; then
    echo "Setting up $venv with the extras $1" >&2
    # Ray and vLLM have no build for a later Python than that in .python-version.
    local python=${PYTHON:-$(command -v "python$(<"$root/.python-version")" || echo python3)}
    [ -x "$venv/bin/pip" ] || "$python" -m venv "$venv"
    "$venv/bin/pip" install --quiet --editable "$root[$1]" >&2
    cp "$root/pyproject.toml" "$stamp"
  fi
  export PATH=$venv/bin:$PATH
}
