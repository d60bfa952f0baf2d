/** Opens traces and models from the file browser. The server reads them, with no kernel. */
import type { JupyterFrontEnd } from "@jupyterlab/application";
import {
  ABCWidgetFactory,
  type DocumentRegistry,
  DocumentWidget,
  TextModelFactory,
} from "@jupyterlab/docregistry";
import { Widget } from "@lumino/widgets";
import type { Stored } from "../hosts/stored";
import { jitvizIcon } from "./icon";
import { SavedView } from "./saved";
import { askServer } from "./server";
import type { Sources } from "./source";

export const FACTORY = "jitviz";
export const EXTENSIONS = [".jvt", ".jvdebug", ".onnx"];

/** With no format, JupyterLab neither downloads the file nor can save over it. */
class UnreadModelFactory extends TextModelFactory {
  override get name(): string {
    return FACTORY;
  }

  override get fileFormat(): null {
    return null;
  }
}

export class FileView extends Widget {
  private saved: SavedView;

  constructor(
    private app: JupyterFrontEnd,
    private context: DocumentRegistry.Context,
    sources: Sources,
  ) {
    super();
    this.addClass("jv-lab-tab");
    this.addClass("jv-fill");
    this.saved = new SavedView((place) => sources.open(place, null));
    this.node.append(this.saved.element);
    // This also fires for "Reload from Disk".
    context.fileChanged.connect(this.load, this);
    this.load();
  }

  override dispose(): void {
    this.saved.clear();
    super.dispose();
  }

  private load(): void {
    const { context, app } = this;
    const version = `${context.contentsModel?.last_modified} ${context.contentsModel?.size}`;
    if (!context.contentsModel || version === this.node.dataset.version) return;
    this.node.dataset.version = version;
    this.saved.tell(`Reading ${context.contentsModel.name}…`);
    void this.saved.show(
      askServer<Stored>(app.serviceManager.serverSettings, "view", context.path),
    );
  }
}

export type Viewer = DocumentWidget<FileView>;

class ViewerFactory extends ABCWidgetFactory<Viewer> {
  constructor(
    private app: JupyterFrontEnd,
    private sources: Sources,
  ) {
    const types = [FACTORY];
    super({
      name: FACTORY,
      modelName: FACTORY,
      fileTypes: types,
      defaultFor: types,
      readOnly: true,
    });
  }

  protected createNewWidget(context: DocumentRegistry.Context): Viewer {
    // JupyterLab would copy the whole model into .ipynb_checkpoints on opening it.
    context.createCheckpoint = async () => ({ id: "", last_modified: "" });
    context.save = async () => {}; // nothing can have changed, and the server would refuse it
    const content = new FileView(this.app, context, this.sources);
    const viewer = new DocumentWidget({ content, context });
    viewer.title.icon = jitvizIcon;
    viewer.toolbar.hide();
    return viewer;
  }
}

export function addViewer(app: JupyterFrontEnd, sources: Sources): ABCWidgetFactory<Viewer> {
  const factory = new ViewerFactory(app, sources);
  app.docRegistry.addFileType({
    name: FACTORY,
    displayName: "Graph",
    extensions: EXTENSIONS,
    mimeTypes: ["application/octet-stream"],
    fileFormat: "base64",
    icon: jitvizIcon,
  });
  app.docRegistry.addModelFactory(new UnreadModelFactory());
  app.docRegistry.addWidgetFactory(factory);
  return factory;
}
