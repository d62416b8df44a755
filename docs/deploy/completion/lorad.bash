# bash completion for lorad and loractl. The programs themselves say what fits.

# Sets `words` to the text's words without their quoting, and `quote` to a quote left open.
# COMP_WORDS won't do, because bash also splits it at '=', ':' and '@'.
_lorad_split() {
    local text=$1 word='' started='' letter i
    words=() quote=''
    for ((i = 0; i < ${#text}; i++)); do
        letter=${text:i:1}
        if [[ $letter == "$quote" ]]; then
            quote=''
        elif [[ $letter == \\ && (-z $quote || ($quote == \" && ${text:i+1:1} == [\\\"\$\`])) ]]; then
            i=$((i + 1))
            word+=${text:i:1}
        elif [[ -z $quote && $letter == [\'\"] ]]; then
            quote=$letter
        elif [[ -z $quote && $letter == [[:space:]] ]]; then
            [[ -z $started ]] || words+=("$word")
            word='' started=''
            continue
        else
            word+=$letter
        fi
        started=yes
    done
    words+=("$word")
}

# Names are the users' text: they are quoted for the command line, and never expanded.
_lorad_complete() {
    local line=${COMP_LINE:0:COMP_POINT} words quote kept candidate
    _lorad_split "${line%"$2"}"
    kept=${words[-1]} # bash replaces only what follows this
    _lorad_split "$line"
    words=("${words[@]/#\~\//"$HOME"/}")
    COMPREPLY=()
    while IFS= read -r candidate; do
        candidate=${candidate%%$'\t'*}
        if [[ -z $candidate ]]; then
            compopt -o default
            continue
        fi
        candidate=${candidate#"$kept"}
        case $quote in
        \') candidate=${candidate//\'/"'\\''"} ;;
        \") [[ $candidate != *[\\\"\$\`!]* ]] || continue ;;
        *) printf -v candidate %q "$candidate" ;;
        esac
        COMPREPLY+=("$candidate")
    done < <("${words[0]}" --complete "${words[@]:1}" 2>/dev/null)
}

complete -F _lorad_complete lorad loractl
