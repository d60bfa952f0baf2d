import { LabIcon } from "@jupyterlab/ui-components";

export const jitvizIcon = new LabIcon({
  name: "jitviz:graph",
  svgstr: `<svg xmlns="http://www.w3.org/2000/svg" width="16" viewBox="0 0 24 24">
    <g class="jp-icon3 jp-icon-selectable" fill="#616161">
      <rect x="2" y="2" width="8.5" height="5.5" rx="1.5"/>
      <rect x="13.5" y="2" width="8.5" height="5.5" rx="1.5"/>
      <rect x="6" y="16" width="12" height="6" rx="1.5"/>
      <path d="M5.3 7h2v3.7h9.4V7h2v5.7H13V17h-2v-4.3H5.3z"/>
    </g>
  </svg>`,
});
