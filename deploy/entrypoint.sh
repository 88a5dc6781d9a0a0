#!/bin/bash
# Runs its arguments with the variables of CANN and NNAL set.

# In a function, as a sourced script would otherwise read the command as its own arguments.
set_variables() {
    local folder=${ASCEND_FOLDER:-/usr/local/Ascend}
    source "$folder/ascend-toolkit/set_env.sh" &&
        source "$folder/nnal/atb/set_env.sh" --cxx_abi=1
}

set_variables || exit
exec "$@"
