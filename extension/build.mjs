// Builds the views into the Python package.
import { mkdir, rename, writeFile } from "node:fs/promises";
import { fileURLToPath } from "node:url";
import { build } from "esbuild";

const here = fileURLToPath(new URL(".", import.meta.url));
const outdir = fileURLToPath(new URL("../jitviz/views/static", import.meta.url));

const { outputFiles } = await build({
  absWorkingDir: here,
  entryPoints: {
    views: "src/index.ts",
    loader: "src/hosts/loader.ts",
    picture: "src/picture/index.ts",
  },
  outdir,
  bundle: true,
  minify: true,
  format: "esm",
  target: "es2022",
  loader: { ".css": "text" },
  // The code is loaded from blob and data URLs, which make stack traces unreadable.
  footer: { js: "//# sourceURL=jitviz-views.js" },
  write: false,
});

await mkdir(outdir, { recursive: true });
for (const file of outputFiles) {
  // A running kernel may read the file at any moment, so it must never be half written.
  const partial = `${file.path}.${process.pid}.tmp`;
  await writeFile(partial, file.contents);
  await rename(partial, file.path);
}
