# Added by keyvm. Commands run in a login shell, and /etc/profile has just replaced the PATH that
# the image or the caller set. This puts it back.
if [ -n "${BASH-}" ] && [ -r "/proc/$$/environ" ]; then
    while IFS= read -r -d '' keyvm_variable; do
        case $keyvm_variable in PATH=*) PATH=${keyvm_variable#PATH=} ;; esac
    done <"/proc/$$/environ"
    unset keyvm_variable
fi
