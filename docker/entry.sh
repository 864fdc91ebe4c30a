#!/usr/bin/env bash
# entry.sh head | ready | submit COMMAND key=value...
set -euo pipefail

export RAY_AUTH_MODE=token RAY_AUTH_TOKEN_PATH=${RAY_AUTH_TOKEN_PATH:-/run/ray/token}
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled:// RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0
clone=$(dirname "$0")/..
port=${DASHBOARD_PORT:-8265}
address=http://127.0.0.1:$port

if [[ ${1:-} != ready && -n ${RUN_AS_OWNER_OF:-} && ! -O $RUN_AS_OWNER_OF ]]; then
  owner=$(stat -c %u:%g "$RUN_AS_OWNER_OF")
  export HOME=$XDG_CACHE_HOME/home USER=blockdraft # torch asks for a name, and the image has none for this user
  mkdir -p "$HOME"
  find "$XDG_CACHE_HOME" "$(dirname "$RAY_AUTH_TOKEN_PATH")" ! -uid "${owner%:*}" -exec chown -h "$owner" {} +
  # Docker makes missing host folders as root's.
  find "$clone"/{outputs,data} outputs -maxdepth 0 -user root -empty -exec chown "$owner" {} + || true
  exec setpriv --reuid "${owner%:*}" --regid "${owner#*:}" --clear-groups "$0" "$@"
fi

case ${1:-} in
head)
  store_bytes=$((${STORE_GB:-16} * 1000 * 1000 * 1000))
  if (($(df --output=size -B1 /dev/shm | tail -n 1) <= store_bytes)); then
    echo "Shared memory is no larger than the object store of ${STORE_GB:-16} GB. Raise SHM_GB, or lower STORE_GB." >&2
    exit 1
  fi
  mkdir -p "$(dirname "$RAY_AUTH_TOKEN_PATH")"
  [[ -s $RAY_AUTH_TOKEN_PATH ]] || (umask 077 && python3 -c 'import secrets; print(secrets.token_hex(32))' >"$RAY_AUTH_TOKEN_PATH")
  export SGLANG_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo NCCL_SOCKET_IFNAME=lo
  # Without this file in its home, a head probes cloud metadata addresses.
  [[ -e $HOME/ray_bootstrap_config.yaml ]] || echo '{}' >"$HOME/ray_bootstrap_config.yaml"
  exec ray start --head --block --dashboard-host "${DASHBOARD_HOST:-127.0.0.1}" --dashboard-port "$port" \
    --object-store-memory "$store_bytes" "${@:2}"
  ;;
ready)
  exec ray job list --address "$address" >/dev/null
  ;;
submit)
  exec python3 "$clone/docker/submit.py" "$address" "${@:2}"
  ;;
*)
  echo "Usage: entry.sh head | ready | submit COMMAND key=value..." >&2
  exit 2
  ;;
esac
