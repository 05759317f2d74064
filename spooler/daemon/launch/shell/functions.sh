# Gives a job's shell the functions conda, mamba, micromamba and module, which a prompt has and does not export.
#
# bash reads this file as BASH_ENV, and other shells are told to read it, so it is POSIX sh that holds under -e and -u.
# Reading it starts no program: each function loads the real one when it is first called, and is replaced by it.

if [ "${_spooler_read_by-}" != "$$" ]; then
  _spooler_read_by=$$

  # The profile of a login shell may have reset PATH. On a cluster, Slurm's commands would still be found.
  if [ -n "${SPOOL_SLURM_PATH-}" ] && _spooler_file=$(PATH=$SPOOL_SLURM_PATH; command -v srun); then
    case :$PATH: in *:"${_spooler_file%/*}":*) ;; *) PATH=${_spooler_file%/*}:$PATH ;; esac
  fi
  unset SPOOL_SLURM_PATH

  # The user's own BASH_ENV, which this file took the place of.
  if [ -n "${BASH_VERSION-}" ] && [ -n "${SPOOL_BASH_ENV-}" ]; then
    case $SPOOL_BASH_ENV in
      '~/'*) _spooler_file=${HOME-}${SPOOL_BASH_ENV#?} ;;
      *'$'*) _spooler_file=${SPOOL_BASH_ENV@P} ;;
      /*) _spooler_file=$SPOOL_BASH_ENV ;;
      *) _spooler_file=./$SPOOL_BASH_ENV ;;
    esac
    if [ -e "$_spooler_file" ]; then . "$_spooler_file"; fi
  fi

  {
    # NAME [PATH]...: whether NAME is not yet a function, and its program is at a PATH or on the search path.
    _spooler_lacks() {
      if typeset -f "$1" >/dev/null 2>&1; then return 1; fi
      [ -f "${2-}" ] || [ -f "${3-}" ] || command -v "$1" >/dev/null
    }

    # NAME [PATH]...: removes our function NAME, and finds its program and the installation that has it.
    _spooler_find() {
      unset -f "$1"
      if [ -f "${2-}" ]; then _spooler_program=$2
      elif [ -f "${3-}" ]; then _spooler_program=$3
      else _spooler_program=$(command -v "$1") || { echo "$1: command not found" >&2; return 127; }
      fi
      _spooler_root=$(readlink -f -- "$_spooler_program")
      _spooler_root=${_spooler_root%/*/*}
    }

    _spooler_load_conda() {
      _spooler_find conda "${CONDA_EXE-}" || return
      [ -f "$_spooler_root/etc/profile.d/conda.sh" ] || _spooler_root=$("$_spooler_program" info --base) || return
      . "$_spooler_root/etc/profile.d/conda.sh"
    }

    _spooler_load_mamba() {
      _spooler_find "$@" || return
      if [ -z "${MAMBA_ROOT_PREFIX-}" ] && [ -d "$_spooler_root/conda-meta" ]; then
        export MAMBA_ROOT_PREFIX="$_spooler_root"
      fi
      if _spooler_hook=$("$_spooler_program" shell hook --shell posix 2>/dev/null); then
        eval "$_spooler_hook"
      else  # mamba 1 has no hook, and builds on conda's functions
        . "$_spooler_root/etc/profile.d/conda.sh" && . "$_spooler_root/etc/profile.d/mamba.sh"
      fi
    }

    _spooler_load_module() {
      unset -f module ml
      if [ -n "${BASH_VERSION-}" ]; then . "$MODULESHOME/init/bash"
      elif [ -n "${ZSH_VERSION-}" ]; then . "$MODULESHOME/init/zsh"
      else . "$MODULESHOME/init/sh"
      fi
    }

    # MAMBA_EXE is either of the two programs. The hook of each defines only the function of its own name.
    _spooler_mamba='' _spooler_micromamba='' _spooler_beside_conda=${CONDA_EXE:+${CONDA_EXE%/*}/mamba}
    case ${MAMBA_EXE-} in
      */mamba) _spooler_mamba=$MAMBA_EXE ;;
      */micromamba) _spooler_micromamba=$MAMBA_EXE ;;
    esac

    if _spooler_lacks conda "${CONDA_EXE-}"; then
      conda() { _spooler_load_conda || return; conda "$@"; }
    fi
    if _spooler_lacks mamba "$_spooler_mamba" "$_spooler_beside_conda"; then
      mamba() { _spooler_load_mamba mamba "$_spooler_mamba" "$_spooler_beside_conda" || return; mamba "$@"; }
    fi
    if _spooler_lacks micromamba "$_spooler_micromamba"; then
      micromamba() { _spooler_load_mamba micromamba "$_spooler_micromamba" || return; micromamba "$@"; }
    fi
    if [ -n "${MODULESHOME-}" ] && _spooler_lacks module "$MODULESHOME/init/sh" "$MODULESHOME/init/bash"; then
      module() { _spooler_load_module || :; module "$@"; }
      ml() { _spooler_load_module || :; ml "$@"; }
    fi
  } 2>/dev/null  # keeps these lines out of the trace of a script with -x
fi
