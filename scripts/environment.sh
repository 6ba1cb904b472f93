# Sourced by the other scripts. `use_environment EXTRAS` makes .venv, or adds to it, when those
# extras have not been installed from the present pyproject.toml, and puts it first on PATH.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

use_environment() {
  local venv=$root/.venv
  local stamp=$venv/installed-$1
  if ! cmp -s "$root/pyproject.toml" "$stamp"; then
    echo "Setting up $venv with the extras $1" >&2
    [ -x "$venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$venv"
    # The release of torch that the tests and the documented figures were run on.
    "$venv/bin/pip" install --quiet torch==2.13.0 >&2
    "$venv/bin/pip" install --quiet --editable "$root[$1]" >&2
    cp "$root/pyproject.toml" "$stamp"
  fi
  export PATH=$venv/bin:$PATH
}
