# For thinkers to source: . "$(dirname "$0")/../_lib/common.sh"

# Ends the script unless a thinker's variables are set, and any others that are named.
_require_env() {
    for _variable in THINKER_NAME THINKERS_DIR IDENTITY_NAME IDENTITY_DIR TRAJ_ID TRAJ_DIR MEM_DIR "$@"; do
        if [ -z "$(printenv "$_variable")" ]; then
            echo "$_variable is not set" >&2
            exit 1
        fi
    done
}
