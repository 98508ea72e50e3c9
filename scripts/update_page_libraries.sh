#!/usr/bin/env bash
# Installs the latest release of the chat page's libraries with npm, and writes them to assets/ as minified modules.
# The page's content security policy allows only the server's own scripts, so they are shipped in the package.
set -euo pipefail
assets=$(cd "$(dirname "$0")/../src/ropewalk/server/assets" && pwd)
work_directory=$(mktemp -d)
trap 'rm -rf "$work_directory"' EXIT
cd "$work_directory"
npm install --silent --no-save --prefix . esbuild marked temml highlight.js

mkdir -p "$assets/vendor"
bundle_library() {  # package, module source
    echo "$2" | npx esbuild --bundle --minify --format=esm --legal-comments=none > "$assets/vendor/${1%.js}.js"
    printf '%s %s\n\n' "$1" "$(node -p "require('./node_modules/$1/package.json').version")"
    cat "node_modules/$1"/LICENSE*
    echo
}
{
    bundle_library marked 'export { Marked } from "marked"'
    bundle_library temml 'export { default } from "temml"'
    bundle_library highlight.js 'export { default } from "highlight.js/lib/common"'
} > "$assets/vendor/LICENSES.txt"
