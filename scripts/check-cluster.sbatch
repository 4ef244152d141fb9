#!/bin/bash
# Tries zcoll on a cluster, and leaves one report to send back. From the top of zcoll's sources:
#     sbatch --nodes 16 scripts/check-cluster.sbatch
# `zcoll` has to be on PATH. REQUIRE=tcp suits a cluster with no RDMA, and MPI=pmix a Slurm without PMI-2.
# MPICC and MPIEXEC name the site's MPI, and SOURCES the top of the sources if the job starts elsewhere.
#SBATCH --job-name=zcoll-check
#SBATCH --output=zcoll-report-%j.txt
#SBATCH --ntasks-per-node=2
#SBATCH --time=01:00:00
set -uo pipefail
exec 2>&1
launch=(srun "--mpi=${MPI:-pmi2}")
benches=${SOURCES:-.}/benches/mpi
# The other nodes have to see the yardstick, so it is built where the job starts.
scratch=$(mktemp -d "$PWD/zcoll-scratch-XXXXXX") || exit
trap 'rm -rf "$scratch"' EXIT
summary=() status=0

# part NEED TITLE COMMAND...: a failure ends nothing, but one that is `needed` fails the job.
part() {
    local need=$1 title=$2 verdict=ok
    shift 2
    printf '\n==== %s\n' "$title"
    if ! timeout --kill-after 30 600 "$@" 2>&1 </dev/null | tee "$scratch/output"; then
        if [[ $need == optional ]] || grep -qE 'ZCOLL_OFFLOAD is|the provider .* cannot start' "$scratch/output"; then
            verdict="not available"
        else
            verdict=FAILED status=1
        fi
    fi
    summary+=("$title: $verdict")
    [[ $verdict == ok ]]
}

echo "zcoll's report of $(date -u '+%F %R') UTC, on ${SLURM_JOB_NODELIST:-no nodes of Slurm}"
part needed "info" srun --label --ntasks "${SLURM_JOB_NUM_NODES:-1}" --ntasks-per-node 1 zcoll info --json
for provider in off auto ucc multicast; do
    part needed "check with ZCOLL_OFFLOAD=$provider" \
        env "ZCOLL_OFFLOAD=$provider" "${launch[@]}" zcoll check --require "${REQUIRE:-verbs}"
done
part needed "bench pairs" "${launch[@]}" zcoll bench pairs
part needed "bench offload" "${launch[@]}" zcoll bench offload

suites=(allreduce_typed bcast_typed) layouts=()
if [[ -e $benches/layouts.tsv ]]; then layouts=(--layouts "$benches/layouts.tsv"); fi
part needed "typed suites on zcoll" "${launch[@]}" zcoll bench "${suites[@]}" "${layouts[@]}" --csv &&
    cp "$scratch/output" "$scratch/zcoll"
if part optional "building for the site's MPI" "${MPICC:-mpicc}" -O2 "$benches/yardstick.c" -o "$scratch/yardstick" &&
    part optional "typed suites on the site's MPI" \
        "${MPIEXEC:-mpiexec}" -n "${SLURM_NTASKS:-2}" "$scratch/yardstick" "$benches/layouts.tsv" "${suites[@]}" &&
    [[ -e $scratch/zcoll ]]; then
    printf '\n==== side by side, in microseconds\n%-16s %-24s %12s %12s %9s\n' suite case MPI zcoll speed-up
    awk -F , 'NF != 6 || $5 + 0 <= 0 { next } NR == FNR { ours[$1, $2, $4] = $5; next } ($1, $2, $4) in ours {
        time = ours[$1, $2, $4]; printf "%-16s %-24s %12.1f %12.1f %9.2f\n", $1, $2, $5 / 1000, time / 1000, $5 / time
    }' "$scratch/zcoll" "$scratch/output"
fi

printf '\n==== summary\n'
printf '%s\n' "${summary[@]}"
exit "$status"
