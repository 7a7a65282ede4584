# Completes a command's options from its --help, and file names otherwise. Installed under each command's name.
_nnunet() {
  [[ $2 == -* ]] || return 0
  mapfile -t COMPREPLY < <(compgen -W "$("$1" --help | grep -oE '^  -[^ ,]+(, -[^ ,]+)*' | tr -d ,)" -- "$2")
}
complete -o default -F _nnunet "${BASH_SOURCE[0]##*/}"
