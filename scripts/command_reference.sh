#!/usr/bin/env bash
# Prints docs/commands.md, generated from the --help output of the executables in the directory $1.
set -euo pipefail
export LC_ALL=C
printf '# Commands\n\nMade by `./run docs` from the options that the commands declare. All of them take these:\n\n```\n'
"$1/nnunet_doctor" --help | sed -n '/^  --threads/,$p'
printf '```\n'
for command in "$1"/nnunet_*; do
  printf '\n## %s\n\n```\n%s\n```\n' "${command##*/}" "$("$command" --help | sed '/^  --threads/,$d')"
done
